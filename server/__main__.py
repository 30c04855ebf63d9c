from pagemill.server.cli import main

raise SystemExit(main())
