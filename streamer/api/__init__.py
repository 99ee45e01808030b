"""What a program calls: engines and contexts."""
