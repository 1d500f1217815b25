package rpc

var grantActions = map[string]action{}
