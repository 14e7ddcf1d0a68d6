"""Logs, metrics and traces, each fed by the dispatcher's events. None of them holds an argument, result or secret."""
