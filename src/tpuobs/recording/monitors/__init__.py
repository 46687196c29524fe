"""Checks that run beside the loop, on threads of their own."""
