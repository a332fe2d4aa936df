"""False alarms, detection delay and adaptation of the guard, in seeded simulations."""
