"""Cuts a traced gradient before the steps that would multiply its factors out."""
