from d3ds.cli import main

main()
