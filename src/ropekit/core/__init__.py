"""What every layer shares: the plan of a rotation, the arguments of a call, and their checks."""
