"""`TEST_MYSQLD=/path/to/mysqld python -m tests.rig.with_mysql COMMAND...`: runs tests on MySQL in place of MariaDB."""

import os
import subprocess
import sys

from tests.rig.servers import MySQLServer

if __name__ == "__main__":
    if not os.environ.get("TEST_MYSQLD") or not sys.argv[1:]:
        sys.exit(__doc__)
    # Its data is thrown away, so it need not wait for the disk.
    with MySQLServer(innodb_flush_log_at_trx_commit=0, innodb_doublewrite="off", max_connections=500) as server:
        code = subprocess.call(sys.argv[1:], env={**os.environ, "TEST_MYSQL_URL": server.admin_url})
    sys.exit(code)
