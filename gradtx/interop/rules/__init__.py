"""Rules and schedules that exist only to reproduce another framework's. Configs may name them."""
