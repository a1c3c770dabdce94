import pytest

from orchestrator.pipelines.credentials import masked

TOKEN = "hunter2Xq7Lm4Rz9Pk3Vb"


@pytest.mark.parametrize(
    "text",
    [
        "url: https://me:%s@api.test/v1",
        "url: https://%s@git.test/repo",
        "url: https://hooks.test/services/T01/%s",
        "url: https://api.test/v1?a=1&access_token=%s&b=2",
        "url: https://api.test/v1?key=%s",
        "headers:\n  Authorization: Bearer %s\n  Accept: text/plain",
        "headers: {X-Shop-Key: '%s'}",
        '{"json": {"user": {"apiKey": "%s"}}}',
        "env:\n  PGPASSWORD: two words %s",
        "privateKey: |\n  first\n  %s\nnext: 1",
        "x-shared: &shared %s\npassword: *shared",
        "inputs: [{name: dbPassword, default: %s}]",
        "inputs: [{name: iban, secret: true, default: %s}]",
        "tasks: [{type: core/var, value: %s, output: token}]",
        "password: ${'%s'}",
        "script: curl -u me:%s https://api.test",
        "script: |\n  curl -H 'X-Api-Key: %s' https://api.test",
        "script: |\n  export TOKEN=%s\n  login --password %s\n  mysql -u me -p%s",
        'body: \'{"password": "%s"}\'',
        "# the old password: %s\ntasks: []",
        "Not YAML: [ sign in with password=%s",
    ],
)
def test_a_credential_is_masked_and_the_lines_keep_their_numbers(text):
    text = text.replace("%s", TOKEN)
    shown = masked(text)
    assert (TOKEN in shown, "[redacted]" in shown, shown.count("\n")) == (False, True, text.count("\n"))


@pytest.mark.parametrize(
    "text",
    [
        "headers:\n  Authorization: Bearer ${secret('shop')}\n  Idempotency-Key: order-1",
        "url: https://me:${secret('shop')}@api.test:8443/v1/getCustomerOrders/${id}?token=${token}",
        "inputs: [{name: password, secret: true, required: true}]",
        "cases: [{key: paid, value: 1}]\nauthor: Ada\nmaxTokens: 100\ntokenUrl: https://api.test/token",
        'script: login --password "$PASSWORD"',
        "text: Basic checks are done",
    ],
)
def test_what_is_no_credential_is_left_alone(text):
    assert masked(text) == text
