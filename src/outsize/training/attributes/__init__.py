"""The state that a job keeps outside any `state_dict`: finding it, saving it and putting it back."""
