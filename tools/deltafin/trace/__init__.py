"""What `router_trace.jsonl` says about the use of experts: the counts, and their picture."""
