"""What the bytecode machines share: a table of opcodes becomes a codec and a text form."""
