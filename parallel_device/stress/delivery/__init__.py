"""Runs in which the schedule also decides when messages arrive.

They stand for a network that keeps only each sender's order to one receiver. Arrivals are not
played one by one, since most of their orders make no difference. Instead, each call that could
tell is a question, such as which message a receive takes. An answer is allowed if some order of
arrivals gives both it and all earlier answers.
"""
