"""Backends. Each makes one attempt and reports what happened; timers, retries and keys are the dispatcher's."""
