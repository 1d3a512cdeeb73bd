from bnn.cli import main

main()
