"""One model on other frameworks and engines, correct and with planted bugs."""
