"""Turn an expected error into its text, which a rank can return to the test."""

REFUSALS = (ValueError, TypeError, RuntimeError, IndexError)


def describe_error(action, kinds=REFUSALS):
    """Call `action` and return its error as `Type: message`, or "no error". Errors of other kinds pass."""
    try:
        action()
    except kinds as error:
        return f"{type(error).__name__}: {error}"
    return "no error"
