"""What an application or an operator asks for."""
