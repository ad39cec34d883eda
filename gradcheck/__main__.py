"""`python -m gradcheck`."""

from gradcheck.cli import main

raise SystemExit(main())
