from tenfold._cli import main

raise SystemExit(main())
