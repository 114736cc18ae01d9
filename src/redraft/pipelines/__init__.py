"""Pipelines: job files with stages.

A pipeline is one batch. Each row of its input is a session that calls no model, and each stage of a row
is a further session of that batch. A row runs whenever one of its stages gets a verdict, and then
writes the next stages as a submit writes rows. So the rules for reruns carry every change downstream.
"""
