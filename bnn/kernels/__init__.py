"""The back ends, and the descriptions of work that they take."""
