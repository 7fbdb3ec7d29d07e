"""`pdserve check`: tests a running deployment from outside, and says what that proved."""
