"""The back ends, which run the step of a leaf on whole arrays or on the rows touched."""
