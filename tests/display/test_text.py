import pytest

from orchestrator.display.text import without_passwords


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("redis://:hunter2@host:6379/0", "redis://:***@host:6379/0"),
        ("mysql://shop:a/b@c@host/db", "mysql://shop:***@host/db"),
        ("postgresql://host/db?password=hunter2&x=1", "postgresql://host/db?password=***&x=1"),
        ("https://host:8443/users/a@example.org", None),
        ("https://host:8443?to=a@example.org", None),
        ("http://[::1]:80/a@b", None),
    ],
)
def test_only_a_urls_password_is_hidden(text, shown):
    assert without_passwords(text) == (shown or text)
