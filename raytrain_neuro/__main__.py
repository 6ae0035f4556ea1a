from raytrain_neuro.cli.main import main

raise SystemExit(main())
