"""Prints the folder to give to fairseq's ``--user-dir``."""

from halfstep.integrations.fairseq import USER_DIR

if __name__ == "__main__":
    print(USER_DIR)
