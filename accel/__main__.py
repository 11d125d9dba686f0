from accel.cli.app import main

main()
