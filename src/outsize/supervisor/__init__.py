"""`outsize run`: one limit for a command and all that it starts.

The supervisor starts the command, and reads the memory of its processes. Each Python process that imports torch
becomes a member: it enters a budget, and keeps to the cap that the supervisor deals it. The others are counted.
Start reading at `supervising.supervise`. Only `joining` ever imports torch, and only in a member.
"""
