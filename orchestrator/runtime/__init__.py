"""The services that clients and workers share."""
