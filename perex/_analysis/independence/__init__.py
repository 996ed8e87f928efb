"""Proves that a function treats every example by itself, and all of them alike.

The function is traced on the batch, and each value gets a `Fact`: whose data each entry depends on, and how. A rule
for each class of primitive carries facts forward. What no rule covers is refused.
"""
