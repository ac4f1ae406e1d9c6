"""The runs to which the planner's rules are fitted, and on which they are tested."""
