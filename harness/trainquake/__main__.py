from trainquake.cli import main

main()
