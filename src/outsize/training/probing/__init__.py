"""A small record of what a job does, by which a run folder tells its own job from a changed one."""
