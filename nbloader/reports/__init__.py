"""The card, the preview, the check and the profile are plain objects that draw themselves."""
