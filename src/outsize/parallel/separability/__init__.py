"""Finding by trial whether a batch's loss can be had from the losses of its parts."""
