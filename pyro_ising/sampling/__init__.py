"""Drawing spins: the samplers that users choose from, and the methods behind the default one."""
