"""What every layer shares: the decision, the policy, the messages and the errors."""
