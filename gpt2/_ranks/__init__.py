"""The processes of a job (its ranks), their groups, and the messages between them."""
