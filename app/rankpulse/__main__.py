from rankpulse.cli import main

raise SystemExit(main())
