"""Explaining a failure from plain records, wherever its devices ran."""
