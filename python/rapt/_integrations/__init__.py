"""The parts of the front ends that stand in for other libraries' attention."""
