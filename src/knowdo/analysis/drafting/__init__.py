"""`knowdo rules`: trying rules on logs, and drafting them from schemas, habits and a policy's text."""
