from agentauth.cli import main

main(prog_name="agentauth")
