"""What a receipt must say on a GPU."""


def check_receipt(receipt):
    """In some containers the driver lists no process, and the right outcome is then unknown."""
    withheld = receipt.outcome == "unknown" and "the driver" in receipt.reason
    assert receipt.verified or withheld, receipt
    print(receipt)
