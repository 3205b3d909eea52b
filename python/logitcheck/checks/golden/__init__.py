"""Recording a golden file, and checking an implementation against one."""
