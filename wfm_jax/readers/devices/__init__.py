"""Readers for the raw files of research devices: ActiGraph, Axivity, Empatica and GENEActiv."""
