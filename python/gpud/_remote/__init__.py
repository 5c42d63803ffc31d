"""Lets one process use objects that stay in another, through proxies."""
