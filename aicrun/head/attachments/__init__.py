"""A client's hold on a run or a step. The same frames go to a viewer in this process or over SSH."""
