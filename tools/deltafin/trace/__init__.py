"""What `router_trace.jsonl` says about the use of experts: its reader, the counts, and their picture."""
