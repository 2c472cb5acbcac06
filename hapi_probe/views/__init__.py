"""What is made from a stored run: its description, exports and figures."""
