"""What a step will take, without taking it: record its operations, time each kind once, and replay the policy."""
