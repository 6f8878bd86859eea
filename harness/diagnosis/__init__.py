"""From failures to findings: triggers, probes and causes."""
