"""What a rule declares and reads: its fields, its slots, and its part in catch-up."""
